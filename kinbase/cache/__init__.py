"""On-disk caches. An entry that is corrupt or inaccessible is a cache miss."""
