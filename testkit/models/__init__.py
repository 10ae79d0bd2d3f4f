"""Generated and published models, with the forward passes that they are held to."""
