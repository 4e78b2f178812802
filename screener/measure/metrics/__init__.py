"""Which metrics exist, and the readings taken of them."""
