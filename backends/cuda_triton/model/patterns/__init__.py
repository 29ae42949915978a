"""Finding what a task computes among the nodes of one of Dynamo's graphs."""
