"""What is kept under OMNIGRPO_HOME and in S3, and when it is cleared."""
