"""aiter.ops.triton.attention. It has no `mla`, by which vLLM detects a kernel that returns its splits unmerged."""
