"""One reader for each way in which a data set may be laid out."""
