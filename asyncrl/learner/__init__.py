"""The learner: it takes batches off the queue, updates the policies in a thread, and publishes them."""
