"""What a consumer needs: choosing a version, pulling it and verifying it. It needs no extra."""
