"""`Dataset.explode`: a record for each item of some lists, which is called a step."""
