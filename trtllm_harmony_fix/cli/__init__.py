"""The commands `trtllm-harmony-serve` and `trtllm-harmony`."""
