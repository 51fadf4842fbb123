"""OpenAI's Responses API, with no state kept between requests."""
