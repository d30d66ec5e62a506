"""The interface of kernels-community/vllm-flash-attn3, which has sinks and always returns the log-sum-exp."""

from .flash_attn_interface import flash_attn_func, flash_attn_varlen_func

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]
