"""Writing outputs safely, from one process or many, within the disk and memory that there are."""
