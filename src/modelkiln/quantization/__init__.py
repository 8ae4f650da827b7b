"""The methods that choose codes and scales."""
