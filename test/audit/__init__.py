"""Audits the compiled AMD kernels. Run it as scripts/audit."""
