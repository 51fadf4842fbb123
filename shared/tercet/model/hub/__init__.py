"""The Hugging Face hub. Its client takes a while to import, so this is imported only when a download is needed."""
