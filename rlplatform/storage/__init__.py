"""Files on a disk or in a bucket, and the cache that each machine keeps."""
