"""Model calls: one path for every provider, which treats each as an unreliable service."""
