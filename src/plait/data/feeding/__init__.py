"""What `fit` draws its batches from: a data set of Plait's, or a pipeline of the user's."""
