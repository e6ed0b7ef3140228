"""OpenAI's formats: request options in; chunks, events and errors out."""
