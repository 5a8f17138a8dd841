"""Link the randomised addresses of one device into one track."""
