"""The present driver beside the released one."""
