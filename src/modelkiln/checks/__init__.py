"""Does an artifact run, and how close is it to its source?"""
