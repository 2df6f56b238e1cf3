"""Writing and running saved controllers."""
