"""Multi-head latent attention (MLA): every head takes its keys and values from one small latent."""
