"""Photos and text to model inputs. These files travel inside checkpoints, so they import no extra."""
