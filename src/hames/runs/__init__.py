"""The one service that starts, steers, lists and follows runs. Every front door only translates to it."""
