"""What localspec keeps on disk, and how it reads the text files that users bring."""
