"""What lies behind `Router` and `Tenant`: one replica and the tenants that it has open."""
