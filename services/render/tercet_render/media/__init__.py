"""Images, from their URLs to the tiles that a worker takes. `image_loader` leads each through the other modules."""
