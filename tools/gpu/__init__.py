"""Everything that needs a GPU, with the packages of this very Python and no network."""
