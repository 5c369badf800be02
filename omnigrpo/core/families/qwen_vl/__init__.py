"""What Qwen's vision-language families share: the image processor, the tower and M-RoPE."""
