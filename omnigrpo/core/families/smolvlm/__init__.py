"""SmolVLM (Idefics3): a SigLIP tower and a Llama."""
