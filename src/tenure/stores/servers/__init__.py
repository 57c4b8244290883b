"""The bindings for MySQL, PostgreSQL and S3. Only `mysql`, `postgresql` and `s3` need a driver."""
