"""Images, video and audio, from their URLs to the items that a worker takes. `loader` leads each through the rest."""
