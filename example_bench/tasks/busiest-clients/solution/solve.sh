#!/bin/bash
# All of solution/ arrives in /solution, and the oracle runs this file.
cp /solution/busiest.sh /app/busiest.sh
