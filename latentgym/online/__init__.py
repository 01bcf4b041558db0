"""The adaptive learner: refits a model as samples arrive, in constant memory."""
