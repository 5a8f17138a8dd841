"""Live positions: from each site's Redis feed to the API's websockets."""
