"""One offline HTML page of plots and tables about a database."""
