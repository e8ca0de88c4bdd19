apiVersion: v2
name: catalog
description: An Application for each service of one environment
version: 1.0.0
