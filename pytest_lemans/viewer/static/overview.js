"use strict";

lemans.watch((page) => lemans.adopt(page, "overview"));
