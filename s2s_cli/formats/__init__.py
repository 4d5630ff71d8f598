"""Read and write users' data files.

`reader.open_table` opens any format as a `Table`. `reader.PairReader` reads its rows as training pairs. For
`generate`, `schema.scan_table` locates its source column and `writer.TableWriter` writes it back with predictions.
"""
