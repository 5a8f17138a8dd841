"""The batch format, pseudonyms and daily keys, which the agent and the server share."""
