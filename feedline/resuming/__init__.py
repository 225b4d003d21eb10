"""What makes a run go on from any checkpoint as if it had never stopped, and saves one when it must stop."""
