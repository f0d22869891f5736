"""A policy behind a WebSocket: the server, in openpi's and vla-evaluation-harness's protocols, and their client."""
