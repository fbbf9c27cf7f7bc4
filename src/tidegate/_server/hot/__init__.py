"""The routes that sit on traffic. They know no database: `app.py` hands them look-ups."""
