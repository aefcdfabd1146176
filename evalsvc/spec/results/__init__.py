"""What each command gives back."""
