"""The encoders of images, video and audio, and the decoders that have to know of them."""
