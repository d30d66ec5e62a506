"""What a script needs round its model: starting up, and getting data in and out."""
