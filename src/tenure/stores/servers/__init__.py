"""The stores on MySQL, PostgreSQL and S3.

`opening` leads from a URL to its store. `sql_stores` holds the two SQL stores, which reach their
server through `database` and take its SQL from `dialects`. Only `mysql`, `postgresql`, `s3` and
`s3_client` need a driver, so they are imported only when a URL asks for them.
"""
