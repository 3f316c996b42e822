"""Drop-ins for other libraries' MLA decode. Put `mla.compat.` before the module's name in your imports."""
