"""Plans grouped products, and the expert layer that is made of them."""
