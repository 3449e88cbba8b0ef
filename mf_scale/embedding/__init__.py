"""From populations to vectors. Nothing above this layer sees an agent."""
