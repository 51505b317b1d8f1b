//! Files that the tools write are neither overwritten nor exposed.
