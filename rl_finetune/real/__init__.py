"""Acting on a real robot's depth images. Nothing here imports a simulator."""
