"""Getting bytes before they are needed, and in as few requests as will do."""
